"""Replay data (the user's rows, self-replay and the buffer), and the policies that mix it into training steps."""
