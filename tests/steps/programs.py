"""Random scenarios: mostly sound, with a step or a fault here and there that is not."""

DTYPES = ["float32", "float32", "float64", "bfloat16", "int32", "int64", "uint8", "bool"]
REDUCTIONS = ["all_reduce"] * 4 + ["reduce", "reduce_scatter", "reduce_scatter_tensor"]
MOVES = ["broadcast", "all_gather", "all_gather_into_tensor", "gather", "scatter", "all_to_all"]
OTHERS = ["all_to_all_single", "all_reduce_coalesced", "barrier"]
ON_GLOO = ["all_gather_coalesced", "monitored_barrier"]
ROOTS = {"reduce": "dst", "gather": "dst", "broadcast": "src", "scatter": "src"}
STORE_STEPS = ["store_set"] * 3 + ["store_get", "store_wait", "store_check", "store_delete_key"]
STORE_STEPS += ["store_add", "store_append", "store_compare_set"]
STORE_STEPS += ["store_queue_push", "store_queue_pop"]
DURATIONS = ["1us", "30us", "1ms", "300ms", "4s", "20s"]
WATCHDOGS = [
    {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"},
    {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"},
    {"TORCH_NCCL_BLOCKING_WAIT": "1"},
    {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0"},
    {"TORCH_UCC_BLOCKING_WAIT": "all"},
]


class Writer:
    def __init__(self, random):
        self.random, self.pick = random, random.choice
        self.backend = self.pick(["nccl", "nccl", "gloo", "ucc"])
        self.world = self.pick([2, 3, 4, 4, 6])
        self.has_cluster = self.world != 3 and self.chance(0.3)
        self.groups = {"default": list(range(self.world))}

    def chance(self, probability):
        return self.random.random() > 1 - probability

    def some_ranks(self, least=1):
        count = self.random.randint(least, self.world)
        return sorted(self.random.sample(range(self.world), count))

    def tensor(self):
        shape = self.pick([[1], [], [3], [2, 3], [6], [5000], [300_000]])
        return {"shape": shape, "dtype": self.pick(DTYPES)}

    def collective(self):
        name = self.pick(REDUCTIONS + MOVES + OTHERS + ON_GLOO * (self.backend == "gloo"))
        name = "barrier" if (name, self.backend) == ("all_reduce_coalesced", "ucc") else name
        options = {"group": (group := self.pick(list(self.groups)))}
        members = self.groups[group]
        if "barrier" not in name:
            options |= self.tensor()
        if name in REDUCTIONS:
            options["op"] = self.pick(["sum", "sum", "max"])
        if name in ROOTS and self.chance(0.5):
            options[ROOTS[name]] = self.pick(members) if members else "last"
        if name == "all_to_all_single" and members and self.chance(0.5):
            options["input_split_sizes"] = [self.random.randint(0, 2) for _ in members]
        if "coalesced" not in name and name != "monitored_barrier" and self.chance(0.15):
            return [{name: options | {"async_op": True}}, *self.later_wait()]
        return [{name: options}]

    def later_wait(self):
        between = self.compute() if self.chance(0.5) else []
        wait = {"wait": {"timeout": "2s"}} if self.chance(0.2) else "wait"
        return [*between, wait] if self.chance(0.85) else between

    def compute(self):
        limit = {"ranks": self.some_ranks()} if self.chance(0.4) else {}
        return [{"compute": {"for": self.pick(DURATIONS), **limit}}]

    def messages(self):
        tensor = self.tensor() | {"tag": self.pick([0, 0, 0, 7])}
        if self.chance(0.5):
            one, other = self.random.sample(range(self.world), 2)
            source = "any" if self.backend == "gloo" and self.chance(0.3) else one
            return [
                {"send": {"dst": other, "ranks": one, **tensor}},
                {"recv": {"src": source, "ranks": other, **tensor}},
            ]
        tensor["group"] = self.pick(list(self.groups))
        ring = [{"isend": {"dst": "next", **tensor}}, {"irecv": {"src": "previous", **tensor}}]
        if self.chance(0.2):
            return [{"send": ring[0]["isend"]}, {"recv": ring[1]["irecv"]}]
        return [*([{"batch_isend_irecv": ring}] if self.chance(0.6) else ring), *self.later_wait()]

    def new_group(self):
        name, members = self.pick("xyz"), self.some_ranks(least=2)
        if name in self.groups:
            return [{"destroy_process_group": {"group": name}}] if self.chance(0.3) else []
        self.groups[name] = members
        options = {"members": members, "as": name, "use_local_synchronization": self.chance(0.2)}
        return [{"new_group": options | ({"timeout": "3s"} if self.chance(0.3) else {})}]

    def loop(self):
        return [{"repeat": self.random.randint(2, 3), "steps": self.steps(2, nested=True)}]

    def recovery(self):
        anew = ["destroy_process_group", {"init_process_group": {"ranks": self.some_ranks(2)}}]
        return [{"try": self.steps(2, nested=True), "except": anew if self.chance(0.6) else []}]

    def refused(self):
        """A call that some backend refuses, or treats specially."""
        splits = [self.random.randint(0, 2) for _ in range(self.world)]
        step = self.pick(
            [
                {self.pick(REDUCTIONS + MOVES): {"dtype": "int16"}},
                {self.pick(REDUCTIONS + MOVES): {"shape": self.pick([[0], [2, 0]])}},
                {self.pick(REDUCTIONS): {"op": self.pick(["avg", "band"]), **self.tensor()}},
                {self.pick([*ON_GLOO, "all_reduce_coalesced"]): {}},
                {"all_to_all_single": {"output_split_sizes": splits}},
                {self.pick(["send", "isend"]): {"dst": 0}},
                {self.pick(["recv", "irecv"]): {"src": self.pick([0, "any"])}},
                {"monitored_barrier": {"timeout": "1500us"}},
            ]
        )
        return [{"try": [step], "except": []} if self.chance(0.7) else step]

    def store(self):
        name = self.pick(STORE_STEPS)
        limit = {"ranks": self.some_ranks()} if self.chance(0.3) else {}
        return [{name: {"key": self.pick(["a", "b{rank}"]), "timeout": "2s", **limit}}]

    def slip(self):
        step = self.pick([{"exit": None}, {"raise": "no"}, self.collective()[0]])
        return [step | {"ranks": self.some_ranks()}]

    def steps(self, count, nested=False):
        kinds = [self.collective] * 10 + [self.compute] * 4 + [self.messages] * 2 + [self.slip]
        kinds += [self.refused] * 2 + [self.store] * 2
        kinds += [] if nested else [self.loop, self.loop, self.loop, self.recovery, self.new_group]
        return [step for _ in range(count) for step in self.pick(kinds)()] or ["barrier"]

    def fault(self):
        rank, length = {"rank": self.pick(range(self.world))}, self.pick(DURATIONS)
        phase = self.pick(["before", "during", "after"])
        operation = self.pick(["any", "any", "collective", "all_reduce"])
        on_a_call = {phase: operation, "nth": self.random.randint(1, 5)}
        at_set_up = {phase: self.pick(["init_process_group", "new_group"])}
        trigger = self.pick([on_a_call] * 3 + [at_set_up, {"at": self.pick(DURATIONS)}])
        lasting = {"for": length} if self.chance(0.5) else {}
        early = on_a_call if phase != "after" else {"before": operation}
        kind, options = self.pick(
            [
                ("crash", trigger),
                ("raise", trigger | {"error": self.pick(["ValueError", "DistBackendError"])}),
                ("stall", trigger | lasting),
                ("stall", trigger | lasting),
                ("slow", trigger | lasting | {"by": self.pick(DURATIONS)}),
                ("late_start", {"by": length}),
                ("partition", trigger | lasting),
                ("delay", trigger | {"by": length}),
                ("flap", trigger | {"down": length, "up": "1ms"}),
                *((kind, early) for kind in ("skip", "repeat", "swap", "wrong_shape")),
                ("wrong_shape", early | {"shape": [4]}),
                ("wrong_dtype", early | {"dtype": self.pick(DTYPES)}),
                ("wrong_shape", early | {"shape": self.pick([[], [0]])}),
                ("wrong_dtype", early | {"dtype": "int16"}),
                ("lost_write", {"before": "store_write"}),
                ("store_slow", {"before": "store", "by": length}),
                ("nan", on_a_call),
                ("bit_flip", on_a_call | {"element": 2, "bit": 9}),
            ]
        )
        if self.has_cluster and self.chance(0.5):
            kind, options = self.pick([("cut", {}), ("throttle", {"to": "0.001%"})])
            return {kind: {"nic": "node1/nic0"} | options | trigger | lasting}
        return {kind: rank | options}

    def scenario(self):
        found = {"backend": self.backend, "world": self.world, "seed": self.pick([0, 0, 1, 2, 3])}
        if self.has_cluster:
            found["cluster"] = {"gpu": "a100", "nodes": 2, "gpus_per_node": self.world // 2}
        if self.world > 3 and self.chance(0.3):
            found["mesh"] = {"data": self.world // 2, "tensor": 2}
            self.groups |= {"data": [], "tensor": []}
        if self.chance(0.3):
            self.groups["some"] = self.some_ranks(least=2)
            found["groups"] = {"some": self.groups["some"]}
        optional = {
            "timeout": ("10s", 0.7),
            "teardown": (True, 0.15),
            "max_restarts": (1, 0.05),
            "env": (self.pick(WATCHDOGS), 0.2),
        }
        found |= {key: value for key, (value, often) in optional.items() if self.chance(often)}
        faults = [self.fault() for _ in range(self.pick([0, 1, 1, 2]))]
        return found | {"steps": self.steps(self.random.randint(1, 7)), "faults": faults}
