"""What a Hugging Face model's class and config say about it. Each function takes any module."""

from typing import Any

from torch import nn

# Arguments that choose a cache or the type of the output, and show no hidden state.
HARMLESS_SWITCHES = ("use_cache", "return_dict")
HIDDEN_STATES_SWITCH = "output_hidden_states"
_LABELS = ("labels", "start_positions", "end_positions")
_TIME_FIRST = ("xlnet", "fsmt")  # These take batches first, as all do, and transpose them inside.


def setting(model: nn.Module, name: str) -> Any:
    return getattr(vars(model).get("config"), name, None)


def is_model(module: nn.Module) -> bool:
    return hasattr(module, "save_pretrained") and hasattr(module, "base_model_prefix")


def is_encoder_decoder(model: nn.Module) -> bool:
    return bool(setting(model, "is_encoder_decoder"))


def generates(model: nn.Module) -> bool:
    return getattr(model, "can_generate", bool)()


def is_causal(model: nn.Module) -> bool:
    """Whether it is a decoder alone that predicts the next token."""
    return generates(model) and not is_encoder_decoder(model) and not type(model).__name__.startswith("XL")


def classifies(model: nn.Module) -> bool:
    return type(model).__name__.endswith(("Classification", "QuestionAnswering"))


def answers_questions(model: nn.Module) -> bool:
    return type(model).__name__.endswith("QuestionAnswering")


def regresses(model: nn.Module) -> bool:
    return setting(model, "problem_type") == "regression"


def is_speech(model: nn.Module, argument: str) -> bool:
    """Whether that argument holds a waveform or a spectrogram."""
    return is_model(model) and argument in ("input_values", "input_features")


def transcribes(model: nn.Module) -> bool:
    writes = generates(model) or type(model).__name__.endswith("CTC")
    return writes and is_speech(model, getattr(model, "main_input_name", ""))


def outside_label(model: nn.Module) -> int | None:
    """The class of the tokens that belong to no entity."""
    return next(
        (int(index) for index, name in (setting(model, "id2label") or {}).items() if name == "O"), None
    )


def before_labels(arguments: tuple[Any, ...]) -> int:
    """How many of a DataLoader's items are inputs. No input has one number for each example."""
    return next(
        (i for i, item in enumerate(arguments) if i and getattr(item, "ndim", 2) == 1), len(arguments)
    )


def switch_off_cache(model: nn.Module) -> None:
    for module in model.modules():
        if setting(module, "use_cache"):
            vars(module)["config"].use_cache = False


def is_time_first(model: nn.Module) -> bool:
    return setting(model, "model_type") in _TIME_FIRST


def takes_token_ids(model: nn.Module) -> bool:
    """Whether this is a text model whose arguments have known meanings, and that takes padded batches."""
    # Without a padding token, a decoder that classifies takes one sequence at a time.
    alone = setting(model, "pad_token_id") is None and type(model).__name__.endswith("Classification")
    return getattr(model, "main_input_name", None) == "input_ids" and not alone


def padding_id(model: nn.Module) -> int:
    return setting(model, "pad_token_id") or 0


def decoder_start(model: nn.Module) -> int:
    start = setting(model, "decoder_start_token_id")
    return padding_id(model) if start is None else start


def position_limit(model: nn.Module) -> int | None:
    """The longest sequence that the model has positions for."""
    limit = setting(model, "max_position_embeddings") or setting(model, "n_positions")
    if not isinstance(limit, int) or limit < 1:
        return None
    for name, module in model.named_modules():
        # RoBERTa counts positions from after its padding index.
        if "position" in name and isinstance(module, nn.Embedding) and module.padding_idx is not None:
            return min(limit, module.num_embeddings - module.padding_idx - 1)
    return limit


def without_labels(model: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Labels would make the model compute its loss. They stay where a decoder takes its input from them."""
    needed = not is_model(model) or (is_encoder_decoder(model) and "decoder_input_ids" not in kwargs)
    return {name: value for name, value in kwargs.items() if needed or name not in _LABELS}


def is_transposed_linear(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")  # GPT-2's linear layer.


def fuse_activations(model: nn.Module) -> None:
    """GPT-2 and T5 spell their GELU out in eight operations."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "NewGELUActivation":
            model.set_submodule(name, nn.GELU(approximate="tanh"))


def forget_ties(model: nn.Module) -> None:
    """`tie_weights` would otherwise put the embedding back over a head that has its own matrix.

    The config's flag is left alone, because some models scale their output by it.
    """
    for module in model.modules():
        if hasattr(module, "_tied_weights_keys"):
            vars(module).update(_tied_weights_keys={}, all_tied_weights_keys={})
