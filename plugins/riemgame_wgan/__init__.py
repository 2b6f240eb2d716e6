"""The experiments of the paper: its games, measures and figures. Running them takes the `wgan` extra."""

from riemgame import Register, hookimpl
from riemgame_wgan import experiments, measures


@hookimpl
def riemgame_register_experiments(register: Register) -> None:
    register("example2", experiments.Example2Experiment)
    register("gaussian", experiments.GaussianExperiment)
    register("mnist", experiments.MnistExperiment)
    register("fashion-mnist", experiments.FashionExperiment)


@hookimpl
def riemgame_register_measures(register: Register) -> None:
    register("f", measures.Value)
    register("angle", measures.Angle)
    register("covariance_error", measures.CovarianceError)
    register("distance", measures.Distance)
    register("emd", measures.EarthMover)
    register("fid", measures.Fid)
    register("imagenet_distance", measures.ImagenetDistance)
