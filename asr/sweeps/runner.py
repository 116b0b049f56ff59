"""Run a sweep's trials one after another, each in a process of its own."""

import functools
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from asr.config import Config
from asr.config.load import differences
from asr.distributed.group import StopRequest
from asr.runs import provenance
from asr.runs.folder import RunFolder
from asr.runs.outputs import ResultFiles
from asr.runs.run import Run, load_config
from asr.support.errors import InputError, shortlist
from asr.support.files import write_output, writing
from asr.support.log import log, silenced
from asr.support.processes import die_with_parent
from asr.sweeps import results
from asr.sweeps.grid import Trial

# A run may continue with other values for these keys.
_HARMLESS = ("log.", "checkpoint.", "distributed.", "data.num_workers")


class Sweep:
    def __init__(
        self, folder: Path, config: str, overrides: list[str], flags: list[str], overwrite: bool
    ) -> None:
        self.folder, self.config, self.overrides, self.flags = folder, config, overrides, flags
        has_runs = any(RunFolder(run).sweep_log.exists() for run in folder.glob("*/"))
        self._tables = ResultFiles(folder, results.FILES, has_runs)
        self._tables.check(overwrite, [config])
        self._stop = StopRequest()
        self._child: subprocess.Popen[bytes] | None = None

    def run(self, trials: Sequence[Trial], final: bool) -> int:
        """Train the trials that are not done, print their ranking, and return the exit status."""
        # A mistake in the last trial's config should not wait for the others to train.
        configs = [self._checked_config(trial.name, trial.overrides) for trial in trials]
        if len({(c.evaluation.monitor, c.evaluation.direction) for c in configs}) > 1:
            raise InputError("Runs with different monitors cannot be ranked. Sweep each by itself.")
        with self._stop.listening(impatient=False, forward=self._forward):
            statuses = ["waiting"] * len(trials)
            for index, trial in enumerate(trials):
                statuses[index] = self._train(self.folder / trial.name, trial.overrides)
                ranking = results.write(self._tables, trials, statuses, configs[0].evaluation)
            print(results.table(ranking))
            if results.DATA in ranking[0]:
                print(
                    "These settings were validated on different data, so only those with the same "
                    f"{results.DATA} are ranked together{', and --final has no winner' * final}."
                )
                statuses += ["refused"] * final
            elif final and ranking[0]["runs"] and not self._stop.number:
                statuses.append(self._train_final(ranking[0], trials[0]))
        print(f"The results are in {self.folder / 'results.csv'} and summary.csv beside it.")
        if self._stop.number or "failed" in statuses:
            print("Run the same command again to continue the runs that are not done.")
        if self._stop.number:
            return 128 + self._stop.number
        return 1 if "failed" in statuses else 2 if "refused" in statuses else 0

    def _train_final(self, winner: dict[str, object], any_trial: Trial) -> str:
        trial = Trial({key: str(winner[key]) for key in any_trial.settings})
        name = f"final,{trial.name}" if trial.settings else "final"
        overrides = [*trial.overrides, "data.train_on_validation=true"]
        self._checked_config(name, overrides)
        status = self._train(self.folder / name, overrides)
        print(f"The run on train and validation together is {status}: {self.folder / name}")
        return status

    def _checked_config(self, name: str, overrides: list[str]) -> Config:
        config, saved = load_config(self.config, self.overrides + overrides), self.folder / name
        if (path := RunFolder(saved).config).exists():
            run = Run(saved, config.without_feature_cache())
            both = (run.continued_config(settings) for settings in (load_config(path), config))
            changes = differences(*(settings.model_dump() for settings in both))
            if changed := [key for key in changes if not key.startswith(_HARMLESS)]:
                raise InputError(
                    f"{saved} was trained with other settings ({shortlist(changed)}), so its "
                    "results would not compare. Choose another --output, or remove that run."
                )
            run.config = run.continued_config(run.config)
            with silenced():
                changed = provenance.changed_inputs(run.folder, run.config, run.data)
            if changed:
                raise InputError(
                    f"{shortlist(changed)} changed after {saved} was trained, so its results would "
                    "not compare. Undo that change, choose another --output, or remove that run."
                )
        return config

    def _train(self, run: Path, overrides: list[str]) -> str:
        if (folder := RunFolder(run)).sweep_done.exists():
            return "done"
        if self._stop.number:
            return "waiting"
        log.info(f"Training {run}")
        command = [sys.executable, "-m", "asr.train", f"--config={self.config}", *self.flags]
        command += [f"--checkpoint_path={run}", "--resume"]
        command += [f"--override={override}" for override in self.overrides + overrides]
        with writing(run):
            run.mkdir(parents=True, exist_ok=True)
            output = folder.sweep_log.open("ab")
        with output:
            # In a session of its own, it gets a Ctrl-C once, from us.
            self._child = subprocess.Popen(
                command,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=functools.partial(die_with_parent, os.getpid()),
            )
            status = self._child.wait()
        if status == 0:
            write_output(folder.sweep_done, "")
            return "done"
        if self._stop.number:
            return "stopped"
        last_lines = folder.sweep_log.read_bytes().decode(errors="replace").splitlines()[-2:]
        log.warning(f"It failed, and the sweep goes on. {folder.sweep_log} ends with:")
        log.warning("\n".join(f"  {line}" for line in last_lines))
        return "failed"

    def _forward(self, number: int) -> None:
        if self._child:
            self._child.send_signal(number)
