"""What a run adds to the loss, the gradient or the update.

`base.py` and `context.py` are the interface. Each built-in method is a folder, whose `config.py` has its settings.
"""
