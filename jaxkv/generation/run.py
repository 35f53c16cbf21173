"""Pickles name this module as the home of these two classes."""

from jaxkv.generation.results import Finish, Generation

__all__ = ["Finish", "Generation"]
