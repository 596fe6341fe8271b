"""Saving and restoring training state by table name, and exchanging tables as safetensors."""

from jaxembed.checkpoint.background import wait
from jaxembed.checkpoint.exchange import load_safetensors, save_safetensors
from jaxembed.checkpoint.store import latest_step, restore, save

__all__ = ["latest_step", "load_safetensors", "restore", "save", "save_safetensors", "wait"]
