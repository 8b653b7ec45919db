"""The settings that belong to no single method, and the tools to declare and check a setting.

A method's own settings are in its folder. `methods/config.py` joins them all into `ReplayConfig`.
"""

from replay_trainer.config.values import Budgeted, budgets_by_name

__all__ = ["DEFAULT_BATCH_SIZE", "DEFAULT_MAX_NEW_TOKENS", "Budgeted", "budgets_by_name"]

DEFAULT_BATCH_SIZE = 32
DEFAULT_MAX_NEW_TOKENS = 64
