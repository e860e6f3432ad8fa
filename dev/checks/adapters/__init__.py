"""Adapters that PEFT has trained, served beside their base model."""
