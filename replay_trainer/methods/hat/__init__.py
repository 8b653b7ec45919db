"""Hard Attention to the Task (Serra et al., arXiv:1801.01423), on the hidden units of one LoRA adapter."""
