"""How the stages run on Ray: the runtime, resources, Ray Data, Tune, Train and DeepSpeed."""
