"""Predicted times against published nccl-tests sweeps, each system left out of its own fit.

Usage: cost_model.py MEASURED.csv, or set NCCL_MEASURED to its path. The columns are system, gpu,
nodes, gpus_per_node, interconnect, collective, bytes and time_us.
"""

import csv
import os
import re
import statistics
import sys
from dataclasses import dataclass, field, replace

from emulator.network import fitting, hardware
from emulator.network.fitting import Sample
from emulator.network.paths import GroupPlacement
from emulator.network.patterns import Load, Pattern

LARGE = 64 << 20
TARGETS = 0.15, 0.10

# Fits start from NCCL's own tables, and so know nothing of the constants that dryrank comes with.
GPU_START = {"a100": 12 * 20, "h100": 18 * 20.6}
LAUNCH_START = 6_600
FABRIC_START = {"latency": 2_000, "efficiency": 0.95}


@dataclass
class System:
    name: str
    gpu: str
    fabric: str | None  # None on one node
    nic: float
    is_stated: bool
    samples: list[Sample] = field(default_factory=list)

    @property
    def kinds(self):
        return {self.gpu, self.fabric} - {None}


def fabric_of(text, gpu):
    """Its kind, and the count and Gb/s of a node's NICs. None if those are not stated."""
    if found := re.match(r"(\d+)x(\d+)G (IB|EFA)", text):
        # The machines with H100s have the second generation of EFA.
        kind = "infiniband" if found[3] == "IB" else "efa2" if gpu == "h100" else "efa"
        return kind, int(found[1]), int(found[2])
    if found := re.match(r"GPUDirect-(TCPXO?) \(([\d.]+) Tbps", text):
        return found[1].lower(), round(float(found[2]) * 5) - 1, 200  # one is the host's own
    return (None, 1, 0) if "only" in text else None


def read(path):
    systems = {}
    with open(path, newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            gpu = hardware.kind_of_gpu(row["gpu"])
            if gpu not in GPU_START:
                continue
            stated = fabric_of(row["interconnect"], gpu)
            fabric, nics, gbps = stated or (hardware.DEFAULT_FABRIC, 8, 0)
            system = System(row["system"], gpu, fabric, gbps * hardware.GBPS, stated is not None)
            nodes, each = int(row["nodes"]), int(row["gpus_per_node"])
            kind = row["collective"].replace("sendrecv", "send")
            spread = GroupPlacement(nodes * each, nodes, each, each, nics)
            sample = Sample(
                spread, Load(Pattern(kind), int(row["bytes"])), float(row["time_us"]) * 1000
            )
            systems.setdefault(system.name, system).samples.append(sample)
    return list(systems.values())


def timing_of(system, constants=None):
    """With the constants that dryrank comes with, if none are given."""
    gpu = hardware.GPUS[system.gpu]
    fabric = hardware.FABRICS[system.fabric or hardware.DEFAULT_FABRIC]
    own = {kind: {} for kind in (system.gpu, system.fabric)}
    for (kind, name), value in (constants or {}).items():
        own.get(kind, {})[name] = value
    gpu, fabric = replace(gpu, **own[system.gpu]), replace(fabric, **own[system.fabric])
    return hardware.timing_of(gpu, fabric, system.nic or gpu.nic)


def pairs(system, constants=None):
    timing = timing_of(system, constants)
    return [(fitting.predict(timing, it), it.time) for it in system.samples]


def start_of(system):
    return {
        (system.gpu, "launch"): LAUNCH_START,
        (system.gpu, "bandwidth"): GPU_START[system.gpu],
        **{(system.fabric, name): it for name, it in FABRIC_START.items() if system.fabric},
    }


def shown_by(system):
    """The constants on which its sweep has something to say."""
    meanings = {
        "launch": (system.gpu, "launch"),
        "local_bandwidth": (system.gpu, "bandwidth"),
        "network_latency": (system.fabric, "latency"),
        "network_bandwidth": (system.fabric, "efficiency"),
    }
    timing = timing_of(system, start_of(system))
    names = fitting.constants_shown_by(timing, system.samples)
    return {meanings[name] for name in names if name in meanings}


def fit(systems, known=None):
    """The constants of these systems' kinds, but for those that are known."""
    start = {key: it for system in systems for key, it in start_of(system).items()}
    known = known or {}
    witnesses = {key: [it for it in systems if key in shown_by(it)] for key in start}
    free = {key: it for key, it in start.items() if witnesses[key] and key not in known}

    def loss(constants, moved):
        return sum(fitting.misfit(pairs(it, start | known | constants)) for it in witnesses[moved])

    most = {key: 1 for key in free if key[1] == "efficiency"}
    return start | known | fitting.descend(free, loss, most)


def errors(system, constants=None):
    """Each with whether it is of a large size."""
    sized = zip(pairs(system, constants), system.samples, strict=True)
    return [(abs(guess / time - 1), it.load.size >= LARGE) for (guess, time), it in sized]


def medians(found):
    everything, large = [e for e, _ in found], [e for e, is_large in found if is_large]
    return statistics.median(everything), statistics.median(large)


def show(label, found, note=""):
    of_all, of_large = medians(found)
    worst = max(error for error, _ in found)
    print(f"{label:<30}{len(found):>5}{of_all:>8.1%}{of_large:>13.1%}{worst:>7.0%}  {note}")


def main():
    path = sys.argv[1] if sys.argv[1:] else os.environ.get("NCCL_MEASURED")
    if not path:
        print("cost model: SKIPPED, for want of measurements; set NCCL_MEASURED to their file")
        return 0
    try:
        everything = read(path)
    except (OSError, KeyError, ValueError) as error:
        sys.exit(f"{path}: cannot be read as measurements: {error!r}")
    systems = [system for system in everything if system.is_stated]
    print(f"{'Median error':<30}{'rows':>5}{'all':>8}{'from 64 MiB':>13}{'worst':>7}")
    together, unseen = [], []
    for system in systems:
        others = fit([it for it in systems if it is not system and it.gpu == system.gpu])
        alone = system.kinds - {kind for kind, _ in others}
        found = errors(system, fit([system], known=others))
        show(system.name, found, f"the only {' and '.join(sorted(alone))}" * bool(alone))
        together += found
        unseen += [] if alone else found
    show("all", together, "targets: {:.0%} and {:.0%}".format(*TARGETS))
    show("those wholly left out", unseen)
    show("with the constants as shipped", [error for it in systems for error in errors(it)])
    for system in (it for it in everything if not it.is_stated):
        show(system.name, errors(system), "not counted: the usual NICs are assumed")
    constants = sorted(fit(systems).items())
    print("Fitted to all:", ", ".join(f"{k} {name} {value:.4g}" for (k, name), value in constants))
    return int(any(error > most for error, most in zip(medians(together), TARGETS, strict=True)))


if __name__ == "__main__":
    sys.exit(main())
