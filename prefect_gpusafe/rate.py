"""A token bucket, which lets a burst through and then a steady rate."""

from dataclasses import dataclass


@dataclass
class Bucket:
    size: float
    rate: float
    used: float = 0
    time: float = 0

    def refill(self, now: float) -> None:
        self.used, self.time = max(0, self.used - (now - self.time) * self.rate), now

    def take(self, amount: float, now: float | None = None) -> bool:
        """Returns whether the amount fits. Given the time, the bucket is refilled first."""
        if now is not None:
            self.refill(now)
        if fits := self.used + amount <= self.size:
            self.used += amount
        return fits
