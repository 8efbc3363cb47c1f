"""The rewrite of peft's LoRA layers. Importing its modules imports peft."""
