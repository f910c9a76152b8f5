"""Drives llama.cpp's own converter and quantizer. It imports no torch, so a missing tool is reported at once."""

import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from lmbase.errors import InputError, TrainingError, suggest

log = logging.getLogger(__name__)
_CONVERTER, _QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"
# The converter writes these itself. Every other type is made from its BF16 or F16 file by the quantizer.
_DIRECT = ("F32", "F16", "BF16", "Q8_0")


class GgufPlan(NamedTuple):
    kind: str
    converter: Path
    quantizer: Path | None

    @property
    def name(self) -> str:
        return f"model-{self.kind}.gguf"


def plan_gguf(kind: str, checkout: Path | None) -> GgufPlan:
    """The tools are looked for in `checkout`, llama.cpp's source folder, and then on the PATH."""
    kind, converter = kind.upper(), _find(_CONVERTER, checkout)
    if not converter:
        found = f"{checkout} has no {_CONVERTER}. " if checkout else ""
        raise InputError(
            f"{found}--gguf needs llama.cpp's {_CONVERTER}, which is part of its source. Get it with `git clone "
            "https://github.com/ggml-org/llama.cpp` and `pip install sentencepiece protobuf`, then add "
            "`--llama-cpp llama.cpp`. Ollama can also import an export without --gguf."
        )
    if kind in _DIRECT:
        return GgufPlan(kind, converter, None)
    if not (quantizer := _find(_QUANTIZER, checkout)):
        raise InputError(
            f"--gguf {kind} needs llama.cpp's {_QUANTIZER}. Install it with `brew install llama.cpp` or "
            f"`conda install -c conda-forge llama.cpp`. The types {', '.join(_DIRECT)} need only the converter."
        )
    known = re.findall(r"^\s*\d+\s+or\s+(\w+)", _run([quantizer, "--help"]).stdout, re.MULTILINE)
    if known and kind not in known:
        raise InputError(
            f"--gguf {kind} is not a GGUF type.{suggest(kind, known)} The types are {', '.join(known)}."
        )
    return GgufPlan(kind, converter, quantizer)


def convert(folder: Path, plan: GgufPlan, dtype: str) -> None:
    """Adds the GGUF file to a folder whose weights are in `dtype`."""
    final, whole = folder / plan.name, folder / "unquantized.gguf"
    first = plan.kind.lower() if not plan.quantizer else "bf16" if dtype == "bfloat16" else "f16"
    steps: list[list[str | Path]] = [
        [
            sys.executable,
            plan.converter,
            folder,
            "--outtype",
            first,
            "--outfile",
            whole if plan.quantizer else final,
        ]
    ]
    steps += [[plan.quantizer, whole, final, plan.kind]] if plan.quantizer else []
    log.info(f"Writing {plan.name} with llama.cpp")
    try:
        for command in steps:
            if (done := _run(command)).returncode:
                final.unlink(missing_ok=True)
                last = "\n".join(done.stdout.strip().splitlines()[-3:])
                raise TrainingError(f"llama.cpp could not write {plan.name}. Its last lines were:\n{last}")
    finally:
        whole.unlink(missing_ok=True)


def _find(name: str, checkout: Path | None) -> Path | None:
    places = [checkout / name, checkout / "build" / "bin" / name] if checkout else []
    places += [Path(found)] if (found := shutil.which(name)) else []
    return next((place.resolve() for place in places if place.is_file()), None)


def _run(command: list[str | Path]) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
