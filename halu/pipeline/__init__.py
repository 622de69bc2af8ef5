"""The stages of a run, in order. They reach Ray only through `halu.cluster`."""
