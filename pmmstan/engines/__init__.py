"""Engines that run a Stan program: an embedded interpreter, and CmdStan."""
