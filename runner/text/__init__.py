"""Prompts on the way in; text, reasoning and tool calls on the way out."""
