import copy

import pytest
import torch
import transformers
from support.conversion import layers_of
from support.families import FAMILIES, padded_ids

import tidnorm
from tidnorm.integrations.huggingface import TidnormCallback, WithPenalty
from tidnorm.integrations.run import Run


class PenalisedTrainer(WithPenalty, transformers.Trainer):
    pass


def examples(name, count):
    ids, real = padded_ids([3 + index % 5 for index in range(count)])
    labels = ids.masked_fill(~real, -100) if name == "gpt2" else torch.arange(count) % 2
    return [
        {"input_ids": ids[i], "attention_mask": real[i].long(), "labels": labels[i]} for i in range(count)
    ]


def trainer_for(model, data, folder, kind=transformers.Trainer, callback=True, **settings):
    defaults = {"per_device_train_batch_size": 4, "save_strategy": "no", "learning_rate": 1e-2}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    arguments = transformers.TrainingArguments(folder, **defaults | quiet | settings)
    return kind(model, arguments, train_dataset=data, callbacks=[TidnormCallback()] if callback else [])


def test_the_callback_freezes_on_time_and_logs_tid(tmp_path):
    model = tidnorm.convert(FAMILIES["bert"].build(), total_steps=None)
    # Five batches an epoch make one step of four batches and one of one.
    settings = {"num_train_epochs": 5, "gradient_accumulation_steps": 4, "logging_steps": 1}
    trainer = trainer_for(model, examples("bert", 20), tmp_path, **settings)
    trainer.train()
    assert {(layer.total_steps, layer.frozen, layer.passes) for layer in layers_of(model).values()} == {
        (10, True, 20)
    }
    logged = [entry for entry in trainer.state.log_history if "mean_tid" in entry]
    assert [entry["step"] for entry in logged] == list(range(1, 9))
    assert all(0 < entry["mean_tid"] < 2 and 0 < entry["var_tid"] < 2 for entry in logged)


def test_a_scheduled_model_needs_no_callback(tmp_path):
    model = tidnorm.convert(FAMILIES["bert"].build(), total_steps=5)
    trainer_for(model, examples("bert", 20), tmp_path, callback=False, max_steps=5).train()
    assert {(layer.frozen, layer.passes) for layer in layers_of(model).values()} == {(True, 4)}


@pytest.mark.parametrize("name", ["gpt2", "t5", "own_norm"])
def test_weight_decay_has_the_same_groups_as_before(name, tmp_path):
    def groups(model):
        trainer = trainer_for(model, None, tmp_path, weight_decay=0.1, remove_unused_columns=False)
        names = {parameter: key for key, parameter in model.named_parameters()}
        return [
            [names[parameter] for parameter in group["params"]]
            for group in trainer.create_optimizer().param_groups
        ]

    assert groups(tidnorm.convert(FAMILIES[name].build(), total_steps=None)) == groups(FAMILIES[name].build())


def test_a_trainer_without_the_callback_decays_as_if_none_had_been_made(tmp_path):
    TidnormCallback()
    model = tidnorm.convert(FAMILIES["gpt2"].build(), total_steps=5)
    trainer = trainer_for(model, None, tmp_path, callback=False)
    stock = transformers.Trainer.get_decay_parameter_names.__wrapped__(trainer, model)
    assert trainer.get_decay_parameter_names(model) == stock
    trainer.add_callback(TidnormCallback)
    assert set(trainer.get_decay_parameter_names(model)) < set(stock)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_resuming_is_exact_before_and_after_the_freeze(name, tmp_path):
    def run(folder, seed, resume=None):
        model = tidnorm.convert(FAMILIES[name].build(seed), total_steps=None)
        settings = {"max_steps": 10, "save_strategy": "steps", "save_steps": 3, "weight_decay": 0.1}
        trainer_for(model, examples(name, 20), folder, **settings).train(resume)
        return model.state_dict()

    expected = run(tmp_path, 0)
    for step in (3, 9):
        resumed = run(tmp_path / "again", 1, str(tmp_path / f"checkpoint-{step}"))
        torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_the_penalty_counts_as_a_mean_over_accumulated_batches(name, tmp_path):
    def build(weight):
        model = tidnorm.convert(
            FAMILIES[name].build(), "rbn", mean_weight=weight, std_weight=weight, momentum=0
        )
        for layer in layers_of(model).values():
            layer.num_batches_tracked.fill_(1)
        return model

    def gradient(model):
        settings = {"max_steps": 1, "gradient_accumulation_steps": 2, "optim": "sgd", "max_grad_norm": 0}
        trainer = trainer_for(model, data * 2, tmp_path, PenalisedTrainer, learning_rate=1.0, **settings)
        trainer._get_train_sampler = lambda *_: range(8)
        before = copy.deepcopy(next(model.parameters()))
        trainer.train()
        return before - next(model.parameters())

    data, twin = examples(name, 4), build(1.0)
    twin(**transformers.default_data_collator(data))
    tidnorm.penalty(twin).backward()
    added = gradient(build(1.0)) - gradient(build(0.0))
    torch.testing.assert_close(added, next(twin.parameters()).grad, rtol=1e-3, atol=1e-4)


def test_rbn_without_its_penalty_is_an_error(tmp_path):
    model = tidnorm.convert(FAMILIES["bert"].build(), "rbn")
    with pytest.raises(tidnorm.TidnormError, match="without its penalty"):
        trainer_for(model, examples("bert", 20), tmp_path, max_steps=10).train()


def test_an_unconverted_model_is_an_error(tmp_path):
    with pytest.raises(tidnorm.InputError, match=r"tidnorm\.convert"):
        trainer_for(FAMILIES["bert"].build(), examples("bert", 4), tmp_path).train()


@pytest.mark.parametrize(
    ("given", "ranks", "expected"), [(None, 2, True), (False, 2, False), (None, 1, None)]
)
def test_sync_is_filled_in_only_where_it_is_open(given, ranks, expected):
    model = tidnorm.convert(FAMILIES["hand_written"].build(), "bn", sync=given)
    Run(model, steps=10, accumulation=1, ranks=ranks).close()
    assert {layer.sync for layer in layers_of(model).values()} == {expected}
