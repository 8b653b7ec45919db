"""The run, and the parts that it puts in order: methods, a batch policy and a trainer's adapter."""
