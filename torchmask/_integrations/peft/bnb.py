"""peft's LoRA layers on bitsandbytes' quantised bases. Importing this imports both libraries."""

from peft.tuners.lora import bnb

from torchmask._integrations.peft.lora import FusedLora


class _LoraLinear4bit(FusedLora, bnb.Linear4bit):
    __module__ = "torchmask.nn"
    _peft_class = bnb.Linear4bit
    _promotes_under_autocast = True


class _LoraLinear8bit(FusedLora, bnb.Linear8bitLt):
    __module__ = "torchmask.nn"
    _peft_class = bnb.Linear8bitLt
    _promotes_under_autocast = True


CLASSES: dict[type, type] = {
    bnb.Linear4bit: _LoraLinear4bit,
    bnb.Linear8bitLt: _LoraLinear8bit,
}
