"""The verdict on a model, which is kept until its state or the code that it reaches changes."""

from typing import Any

from torch import nn

from torchmask._integrations.classes import scratch_of
from torchmask._integrations.transformers import known_code, reasons, snapshot, verified

# A trainer moves between a few states: training and evaluation, with and without its adapters.
_REMEMBERED = 6


class Verdict:
    """On a body, or on the parts of a head model that lie outside its body or its trunk."""

    def __init__(self, model: Any, now: snapshot.Snapshot) -> None:
        self.state, self._objects, self.reach = now.state, now.objects, known_code.Reach()
        modules = [each for each in now.owners if isinstance(each, nn.Module)]
        self.reason_in_loss = next(reasons.against_loss(model, self.reach), None)
        self.reason = next(reasons.against_modules(modules, self.reach), None)
        self.is_causal = _is_causal(model, modules)
        self.has_dropout = _has_active_dropout(modules)


def snapshot_of(model: Any) -> snapshot.Snapshot:
    trunk, functions = verified.trunk_of(model), reasons.registered_functions(model)
    return snapshot.take(model, functions, without=None if trunk is model else trunk)


def judge(model: Any, now: snapshot.Snapshot) -> Verdict:
    earlier = scratch_of(model).get("verdicts", [])
    kept = (each for each in earlier if each.state == now.state and each.reach.is_unchanged())
    verdict = next(kept, None) or Verdict(model, now)
    others = [each for each in earlier if each is not verdict]
    scratch_of(model)["verdicts"] = [verdict, *others][:_REMEMBERED]
    return verdict


def _is_causal(body: Any, modules: list[nn.Module]) -> bool:
    """The layers' flags and the config's must agree, since the masks follow the config."""
    flags = [vars(module)["is_causal"] for module in modules if "is_causal" in vars(module)]
    flags = flags and [*flags, getattr(body.config, "is_causal", True) is not False]
    looks_ahead = getattr(body.config, "use_bidirectional_attention", None) in (True, "all")
    return bool(flags) and all(flags) and not (looks_ahead or verified.is_encoder(body))


def _has_active_dropout(modules: list[Any]) -> bool:
    disabled = [module for module in modules if vars(module).get("_disable_adapters")]
    idle = {each for layer in disabled for each in getattr(layer, "lora_dropout", {}).values()}
    return any(_drops(module) for module in modules if module not in idle)


def _drops(module: nn.Module) -> bool:
    """Attention keeps its rate in an attribute or in the config, and has no dropout module."""
    settings = vars(module) | getattr(vars(module).get("config"), "__dict__", {})
    rates = [v for name, v in settings.items() if name == "p" or "drop" in name or "jitter" in name]
    return module.training and any(isinstance(rate, float) and rate > 0 for rate in rates)
