"""PEFT's `adapter_config.json`."""

from __future__ import annotations

import collections
import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

# Settings that are read here, or that the tensors make needless, or that change nothing in a trained adapter.
_UNDERSTOOD = frozenset(
    "peft_type r lora_alpha lora_dropout rank_pattern alpha_pattern use_rslora modules_to_save bias "
    "init_lora_weights target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out "
    "task_type auto_mapping peft_version base_model_name_or_path revision inference_mode megatron_core "
    "qalora_group_size eva_config runtime_config".split()
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_VARIANTS = {"use_dora": "DoRA", "use_qalora": "QA-LoRA", "alora_invocation_tokens": "Activated LoRA"}


class Config:
    def __init__(self, path: Path) -> None:
        """Refuses any variant of LoRA that is not implemented, including those of later versions of PEFT."""
        self._path = path
        try:
            self._settings = settings = dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a JSON object: {error}.") from None
        if str(kind := settings.get("peft_type")).upper() != "LORA":
            raise NotImplementedError(f"{path} has the peft_type {kind}. td.load_lora reads only LORA.")
        for name, value in settings.items():
            if name not in _UNDERSTOOD and value:
                variant = f" ({_VARIANTS[name]})" if name in _VARIANTS else ""
                raise NotImplementedError(
                    f"{path} sets {name}{variant}, which td.load_lora does not implement."
                )
        if (start := settings.get("init_lora_weights", True)) not in _STARTS_THAT_KEEP_THE_BASE:
            raise NotImplementedError(
                f"{path} has init_lora_weights={start!r}, which td.load_lora does not implement: such an "
                "adapter may be for changed base weights. Have PEFT convert it to a plain LoRA as it saves."
            )
        self.dropout = self._number("lora_dropout", settings.get("lora_dropout") or 0.0)
        if not 0 <= self.dropout < 1:
            raise ValueError(f"{path} has a lora_dropout of {self.dropout}, which is no rate below 1.")
        self.trains_biases = settings.get("bias", "none") != "none"

    def _number(self, name: str, value: Any) -> float:
        if type(value) not in (int, float) or not math.isfinite(value):
            raise ValueError(f"{self._path} has {value!r} for {name}, which must be a number.")
        return value  # type: ignore[no-any-return]

    def _for_module(self, module: str, name: str, patterns: str) -> float:
        """The first pattern that matches the end of the module's name decides, as in PEFT."""
        for pattern, value in (self._settings.get(patterns) or {}).items():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return self._number(patterns, value)
            except re.error as error:
                raise ValueError(f"{self._path} has {pattern!r} in {patterns}: {error}.") from None
        return self._number(name, self._settings.get(name, 8))

    def scale(self, module: str, rank: int) -> float:
        if (stated := self._for_module(module, "r", "rank_pattern")) != rank:
            raise ValueError(
                f"{self._path} gives {module} the rank {stated}, but its factors have the rank {rank}."
            )
        alpha = self._for_module(module, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def saves_whole(self, name: str) -> bool:
        """Whether a tensor is in one of the `modules_to_save`, of which PEFT trains a copy."""
        return any(f"{module}." in name for module in self._settings.get("modules_to_save") or ())


def written(adapted: Mapping[str, tuple[int, float]], modules: Collection[str], **others: Any) -> str:
    """The file's text, from the rank and the scale of each adapted module, and the names of all modules."""
    ranks = {module: rank for module, (rank, _) in adapted.items()}
    alphas = {module: _tidy(rank * scale) for module, (rank, scale) in adapted.items()}
    rank, alpha = (collections.Counter(each.values()).most_common(1)[0][0] for each in (ranks, alphas))
    unlike = lambda values, usual: {f"^{re.escape(name)}": x for name, x in values.items() if x != usual}
    last = lambda module: module.rpartition(".")[2]
    names = {*map(last, adapted)}
    are_enough = all(module in adapted for module in modules if last(module) in names)
    settings = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": unlike(ranks, rank),
        "alpha_pattern": unlike(alphas, alpha),
        "target_modules": sorted(names) if are_enough else "|".join(map(re.escape, adapted)),
        "bias": "none",
        "inference_mode": True,
    }
    return json.dumps(settings | others, indent=2, sort_keys=True) + "\n"


def _tidy(alpha: float) -> float:
    return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-12) else alpha
