"""Conversations: messages to a prompt, and a model's text to a reply."""
