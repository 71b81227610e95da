"""An estimate, and how it is printed."""

from dataclasses import dataclass

from detalign.common.terminal import printable, results
from detalign.data.report.summary import counted


@dataclass(frozen=True)
class Estimate:
    hours: float
    """By the clock, with `concurrent` trials at once."""
    device_hours: float
    longest_trial_hours: float
    """Of a trial that runs to its end, and shares no work with another."""
    time_limit: str
    """For each trial's Slurm job, as `H:MM:SS`."""
    trials: int
    steps: int
    """Of all trials together. Under ASHA, the expected number."""
    concurrent: int
    slots: int
    device: str
    judge_requests: int
    """To endpoints."""
    parts: dict[str, float]
    """The device-hours of each."""
    notes: list[str]
    """What it assumes."""

    def show(self) -> None:
        """Prints it, as `detalign run --estimate` does."""
        several, decimals = self.trials > 1, 0 if self.device_hours >= 100 else 1 if self.device_hours >= 1 else 3
        lines = [
            f"Estimate: {show_hours(self.hours)}, and {self.device_hours:,.{decimals}f} device-hours.",
            f"{counted(self.trials, 'trial')} of {counted(self.steps, 'step')}{' in all' * several}, "
            f"{f'{self.concurrent} at a time, each ' * several}on {self.slots} x {self.device}.",
            f"Where the time goes{', summed over the trials' * several}:",
            *(
                f"  {name:<36}{show_hours(hours / self.slots):>12}{hours / self.device_hours:>6.0%}"
                for name, hours in self.parts.items()
            ),
        ]
        if several:
            lines.append(f"The longest trial takes {show_hours(self.longest_trial_hours)}.")
        if self.judge_requests:
            lines.append(f"The judge's endpoint gets up to about {self.judge_requests:,} requests.")
        lines.append(f"For each trial's job, ask Slurm for `slurm: {{sbatch_args: [--time={self.time_limit}]}}`.")
        results.print(printable("\n".join([*lines, "", *self.notes])))


def show_hours(hours: float) -> str:
    minutes, seconds = divmod(round(hours * 3600), 60)
    if minutes >= 60:
        return f"{minutes // 60:,} h {minutes % 60:02} min"
    return f"{minutes} min {seconds:02} s" if minutes else f"{seconds} s"
