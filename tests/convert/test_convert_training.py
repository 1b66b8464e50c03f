"""Converted models under the usual ways of training."""

import copy
import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.conversion import assert_same, layers_of, loss_of, outcome, state_of, train
from support.families import FAMILIES, HandWritten
from torch import nn
from torch.utils.checkpoint import checkpoint

import tidnorm

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable:FutureWarning")


def warmed(name, norm="balanced", **options):
    family = FAMILIES[name]
    options = {"total_steps": 100} | options if norm == "balanced" else options
    return train(tidnorm.convert(family.build(), norm, **options), family, steps=1), family


class Checkpointed(HandWritten):
    """Checkpoints whole blocks, and a norm that is given no mask."""

    reentrant = None

    def forward(self, ids, attention_mask):
        x = self.embedding(ids)
        for block in self.blocks:
            x = self.run(block, x, attention_mask)
        return self.run(lambda x: self.head(self.norm(x)), x)

    def run(self, function, *args):
        if self.reentrant is None:
            return function(*args)
        return checkpoint(function, *args, use_reentrant=self.reentrant)


def with_checkpointing(model, reentrant):
    model = copy.deepcopy(model)
    if isinstance(model, HandWritten):
        model.__class__, model.reentrant = Checkpointed, reentrant
    else:
        model.config.use_cache = False
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def two_forwards(model, family):
    batches = [family.batch((7, 5, 3), seed=1), family.batch((2, 7, 6), seed=2)]
    sum(loss_of(family.real_output(model(**batch), batch)) for batch in batches).backward()
    return state_of(model)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", ["bert", "t5", "llama", "hand_written"])
def test_checkpointing_gives_the_plain_gradients_and_buffers(name, reentrant):
    model, family = warmed(name)
    checkpointed, batch = with_checkpointing(model, reentrant), family.batch(seed=3)
    assert_same(outcome(checkpointed, family, batch), outcome(model, family, batch))
    assert_same(two_forwards(checkpointed, family), two_forwards(model, family))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", ["t5", "hand_written"])
def test_checkpointing_from_the_first_step(name, reentrant):
    family = FAMILIES[name]
    model, batch = tidnorm.convert(family.build(), "bn"), family.batch((5, 2, 3, 1))
    assert_same(outcome(with_checkpointing(model, reentrant), family, batch), outcome(model, family, batch))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_the_whole_model(reentrant):
    def around(model):
        def run(_, ids, mask):
            return model(ids, mask)

        anchor = torch.zeros(1, requires_grad=True)
        return lambda ids, attention_mask: checkpoint(
            run, anchor, ids, attention_mask, use_reentrant=reentrant
        )

    model, family = warmed("hand_written")
    assert_same(outcome(model, family, family.batch(), around), outcome(model, family, family.batch()))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [True, False])
def test_nested_checkpoints_are_right_or_refused(reentrant):
    class Nested(Checkpointed):
        def run(self, function, *args):
            return super().run(super().run, function, *args)

    model, family = warmed("hand_written")
    nested = with_checkpointing(model, reentrant)
    nested.__class__ = Nested
    if reentrant:
        with pytest.raises(tidnorm.MaskError, match="do not nest reentrant checkpoints"):
            outcome(nested, family, family.batch())
    else:
        assert_same(outcome(nested, family, family.batch()), outcome(model, family, family.batch()))


@pytest.mark.parametrize("name", ["torch_translator", "torch_sequence_first", "hand_written"])
def test_once_warm_routing_reads_no_value(name):
    """Tensors on the meta device have none to read, so on a GPU it never waits."""
    model, family = warmed(name)
    seen = []
    for layer in layers_of(model).values():
        layer.forward = lambda x, layer=layer: seen.append(layer.mask_source(x)) or x
    batch = family.batch((2, 9, 6, 4))
    model.to("meta")(**{key: tensor.to("meta") for key, tensor in batch.items()})
    assert len(seen) == len(layers_of(model)) and all(mask.numel() == 36 for mask in seen)


def test_two_threads_cannot_train_one_model():
    model, family = warmed("hand_written")
    entered, released = threading.Event(), threading.Event()

    def hold(*_):
        if threading.current_thread() is not threading.main_thread():
            entered.set()
            released.wait(30)

    def start_other(*_):
        if threading.current_thread() is threading.main_thread():
            pool.submit(model, **family.batch((2, 7, 6)))
            entered.wait(30)

    model.embedding.register_forward_hook(hold)
    model.blocks[1].register_forward_hook(start_other)
    with ThreadPoolExecutor(1) as pool:
        try:
            with pytest.raises(tidnorm.MaskError, match="two threads"):
                model(**family.batch())
        finally:
            released.set()


def test_a_data_parallel_replica_is_refused():
    model, family = warmed("hand_written")
    with pytest.raises(tidnorm.TidnormError, match="torchrun"):
        model._replicate_for_data_parallel()(**family.batch())


def test_two_forwards_each_use_their_own_mask():
    model, family = warmed("bert", "bn")
    apart = [
        outcome(model, family, family.batch(lengths, seed=seed))
        for seed, lengths in [(1, (7, 5, 3)), (2, (2, 7, 6))]
    ]
    together = two_forwards(model, family)
    names = [name for name in together if name.endswith(".grad")]
    assert_same(
        {name: together[name] for name in names}, {name: apart[0][name] + apart[1][name] for name in names}
    )


@pytest.mark.parametrize("name", ["bert", "own_norm"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_masks(name, clone):
    model, family = warmed(name)
    batch = family.batch((2, 7, 6), seed=2)
    expected = outcome(model, family, batch)
    twin = clone(model)

    def run_original(*_):
        model(**family.batch((7, 7, 1)))

    next(iter(layers_of(twin).values())).register_forward_hook(run_original)
    rows = family.real_output(twin(**batch), batch)
    loss_of(rows).backward()
    assert_same({"output": rows.detach(), **state_of(twin)}, expected)


def test_a_part_outlives_its_model_and_can_be_copied():
    layer = copy.deepcopy(warmed("torch_post")[0].encoder.layers[0])
    gc.collect()
    layer = copy.deepcopy(layer)
    layer(torch.randn(2, 5, 16), src_key_padding_mask=torch.arange(5) >= torch.tensor([[5], [2]]))
    assert layer.norm1.last_moments.count == 7


def test_a_pickle_holds_no_activation():
    def size():
        file = io.BytesIO()
        torch.save(model, file)
        return file.tell()

    model, family = warmed("hand_written")
    before = size()
    output = model(**family.batch((60,) * 50))
    assert size() < before + 500
    assert output.grad_fn is not None


@pytest.mark.parametrize("name", ["bert", "hand_written"])
def test_nothing_outlives_its_use(name):
    model, family = warmed(name)
    batch = family.batch()
    gc.collect()
    gc.disable()
    try:
        model(**batch)
        tokens, owner = weakref.ref(next(iter(batch.values()))), weakref.ref(model)
        del batch
        assert tokens() is None
        del model
        assert owner() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_interrupted_pass_leaves_no_mask_behind(error):
    model, family = warmed("hand_written")
    expected = outcome(model, family, family.batch((2, 7, 6)))

    def interrupt(*_):
        raise error

    with model.blocks[1].ffn.register_forward_hook(interrupt), pytest.raises(error):
        model(**family.batch())
    assert_same(outcome(model, family, family.batch((2, 7, 6))), expected)
    batch = family.batch((2, 7, 6))
    torch.testing.assert_close(family.real_output(model(**batch), batch), expected["output"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaler_and_accumulation_follows_the_plain_run(dtype):
    def run(mixed):
        model = tidnorm.convert(family.build(), total_steps=5, passes_per_step=2)
        optimizer, scaler = (
            torch.optim.SGD(model.parameters(), lr=0.1),
            torch.GradScaler("cpu", 256, enabled=mixed),
        )
        for index in range(10):
            batch = family.batch((9, 7, 8, 3), seed=index)
            assert all(layer.frozen == (index >= 8) for layer in layers_of(model).values())
            with torch.autocast("cpu", dtype, enabled=mixed):
                loss = loss_of(family.real_output(model(**batch), batch))
            scaler.scale(loss).backward()
            if index % 2:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return model.state_dict()

    family = FAMILIES["hand_written"]
    assert_same(run(True), run(False), 0.03)


@pytest.mark.parametrize("stop", [3, 9])
def test_resuming_continues_in_the_right_phase(stop):
    family = FAMILIES["gpt2"]
    first = train(tidnorm.convert(family.build(), total_steps=10), family, steps=stop)
    resumed = tidnorm.convert(family.build(seed=1), total_steps=10)
    resumed.load_state_dict(first.state_dict())
    for model in (first, resumed):
        train(model, family, steps=10 - stop)
    torch.testing.assert_close(resumed.state_dict(), first.state_dict(), rtol=0, atol=0)
    assert all(layer.frozen and layer.passes == 8 for layer in layers_of(resumed).values())


def test_a_layer_that_is_often_skipped_freezes_with_the_rest():
    class Skipping(HandWritten):
        calls = 0

        def forward(self, ids, attention_mask):
            self.calls += 1
            x = self.blocks[0](self.embedding(ids), attention_mask)
            return self.norm(self.blocks[1](x, attention_mask) if self.calls % 3 == 0 else x)

    model = train(tidnorm.convert(Skipping(), total_steps=10), FAMILIES["hand_written"], steps=12)
    assert all(layer.frozen for layer in layers_of(model).values())


def compiled_and_eager(model, family, compile_model, lengths=((7, 5, 3), (2, 7, 6))):
    torch.compiler.reset()
    twin = copy.deepcopy(model)
    for trained, run in ((model, compile_model(model)), (twin, twin)):
        optimizer = torch.optim.SGD(trained.parameters(), lr=0.05)
        for seed, shape in enumerate(lengths):
            optimizer.zero_grad()
            batch = family.batch(shape, seed=seed)
            loss_of(family.real_output(run(**batch), batch)).backward()
            optimizer.step()
    assert_same(state_of(model), state_of(twin), 1e-3)


def fullgraph(model):
    return torch.compile(model, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize(
    "name",
    [
        "hand_written",
        *(pytest.param(name, marks=slow) for name in FAMILIES if name != "hand_written"),
    ],
)
def test_compiled_from_the_first_step_equals_eager(name):
    family = FAMILIES[name]
    model = tidnorm.convert(family.build(), total_steps=2)
    if hasattr(model, "config"):
        model.config.use_cache = False  # torch 2.11 cannot trace the making of a cache.
    compiled_and_eager(model, family, fullgraph)


def test_two_models_compile_in_one_process():
    torch.compiler.reset()
    batch = FAMILIES["hand_written"].batch()
    for norm in ("bn", "brn"):
        model = tidnorm.convert(HandWritten(), norm)
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(**batch), model(**batch))


@slow
@pytest.mark.parametrize("name", ["bert", "hand_written"])
def test_compiled_with_changing_shapes(name):
    family = FAMILIES[name]
    lengths = [(7, 5, 3), (4, 2, 3, 1), (9, 2, 8, 8, 1), (3, 3, 2)]
    compiled_and_eager(tidnorm.convert(family.build(), total_steps=100), family, fullgraph, lengths)


@slow
@pytest.mark.parametrize("name", ["bert", "hand_written"])
def test_compiled_around_checkpoints(name):
    family = FAMILIES[name]
    model = with_checkpointing(tidnorm.convert(family.build(), total_steps=100), reentrant=False)
    compiled_and_eager(model, family, fullgraph)


@slow
def test_compiled_within_a_larger_function():
    family = FAMILIES["hand_written"]
    model = tidnorm.convert(family.build(), "bn", mask=lambda ids, attention_mask: attention_mask)
    compiled_and_eager(model, family, lambda model: fullgraph(lambda **batch: model(**batch) * 1))


@slow
def test_blocks_compiled_one_by_one_share_a_graph():
    def compile_blocks(model):
        for block in model.blocks:
            block.compile(fullgraph=True, backend="aot_eager")
        return model

    model = HandWritten()
    model.blocks = nn.ModuleList(copy.deepcopy(model.blocks[0]) for _ in range(4))
    with torch._dynamo.config.patch(recompile_limit=2):
        compiled_and_eager(tidnorm.convert(model, "bn"), FAMILIES["hand_written"], compile_blocks)


@slow
def test_compiled_with_graph_breaks():
    model = HandWritten()
    model.blocks[1].ffn.register_forward_hook(torch.compiler.disable(lambda *_: None))
    compile_model = lambda model: torch.compile(model, backend="aot_eager")  # noqa: E731
    compiled_and_eager(tidnorm.convert(model, "bn"), FAMILIES["hand_written"], compile_model)


@slow
def test_a_shared_norm_is_refused_under_compile_too():
    model = HandWritten()
    model.blocks = nn.ModuleList([model.blocks[0]] * 2)
    with pytest.raises(Exception, match=r"blocks.0.norm1 is a shared norm"):
        compiled_and_eager(tidnorm.convert(model, "bn"), FAMILIES["hand_written"], fullgraph)


@slow
def test_a_compiled_block_inside_a_checkpoint_is_refused():
    model, family = warmed("hand_written")
    model = with_checkpointing(model, reentrant=True)
    torch.compiler.reset()
    model.blocks[0].compile(backend="eager")
    with pytest.raises(RuntimeError, match="compile around each checkpoint"):
        model(**family.batch()).sum().backward()


def test_inductor_equals_eager():
    family = FAMILIES["bert"]
    model = tidnorm.convert(family.build(), total_steps=100)
    compiled_and_eager(model, family, lambda model: torch.compile(model, fullgraph=True))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["torch_post", "hand_written"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_on_a_gpu_a_step_never_waits_for_the_device(name, reentrant):
    family = FAMILIES[name]
    model = tidnorm.convert(family.build(), total_steps=100).cuda()
    batch = {key: tensor.cuda() for key, tensor in family.batch().items()}
    if name == "hand_written":
        expected = outcome(model, family, batch)
        model = with_checkpointing(model, reentrant)
        assert_same(outcome(model, family, batch), expected, 1e-3)
    for _ in range(32):  # The first passes check a hand-written model's mask.
        model(**batch).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(**batch).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(layer.passes == 33 for layer in layers_of(model).values())
