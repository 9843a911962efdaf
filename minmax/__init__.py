"""Accept/reject min-max optimisation and CESP in PyTorch. x minimises and y maximises."""

# Each is imported on the first use of one of its names (PEP 810), so `minmax --help` does not load torch.
__lazy_modules__ = [
    "minmax.curvature",
    "minmax.diagnosis",
    "minmax.engine.batch",
    "minmax.equilibrium",
    "minmax.game",
    "minmax.keys",
    "minmax.methods.accept_reject",
    "minmax.methods.base",
    "minmax.methods.baselines",
    "minmax.methods.cesp",
    "minmax.methods.graduated",
    "minmax.methods.unrolled",
    "minmax.plotting",
    "minmax.rules",
    "minmax.solver",
    "minmax.trainer",
]

from minmax.curvature import Lanczos, PowerIteration
from minmax.diagnosis import Diagnosis, diagnose
from minmax.engine.batch import BatchResult, solve_batch
from minmax.equilibrium import Certificate, certify
from minmax.game import Game
from minmax.keys import Key
from minmax.methods.accept_reject import AcceptReject, Response
from minmax.methods.base import Method, State, Status
from minmax.methods.baselines import GDA, OMD, Extragradient
from minmax.methods.cesp import CESP
from minmax.methods.graduated import Graduated, recommended
from minmax.methods.unrolled import Unrolled
from minmax.plotting import plot
from minmax.rules import SGD, Adagrad, Adam, Rule
from minmax.solver import Result, solve
from minmax.trainer import Trainer

__version__ = "0.2.0"
__all__ = [
    "CESP",
    "GDA",
    "OMD",
    "SGD",
    "AcceptReject",
    "Adagrad",
    "Adam",
    "BatchResult",
    "Certificate",
    "Diagnosis",
    "Extragradient",
    "Game",
    "Graduated",
    "Key",
    "Lanczos",
    "Method",
    "PowerIteration",
    "Response",
    "Result",
    "Rule",
    "State",
    "Status",
    "Trainer",
    "Unrolled",
    "certify",
    "diagnose",
    "plot",
    "recommended",
    "solve",
    "solve_batch",
]
