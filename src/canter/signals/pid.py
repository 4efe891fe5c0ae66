"""The PID controller of a Lagrange multiplier (Stooke et al., 2020).

Errors are shares of the limit, and time runs to 1 over the budget. At a multiplier of 1 the cost
counts as much as the reward. The price that moves a policy can be any multiple of that, so above 1
the multiplier changes by factors.
"""

import math
from dataclasses import dataclass

PROPORTIONAL, INTEGRAL, DERIVATIVE = 0.5, 30.0, 0.005
STEEPNESS, FASTEST, LARGEST = 4.0, 30.0, 1e4
"""Above 1: the proportional gain on its logarithm, and bounds on that's rise and on itself."""
SMOOTHING, SETTLING = 0.01, 0.03
"""The times over which errors are averaged."""
PATIENCE, PROGRESS, NEAR = 0.05, 0.4, 0.9
"""Near the highest price so far, the integral's gain grows by e in each such time in
which the error has not shrunk that much."""
LOOK_AHEAD = 0.3
"""A policy moves no faster for a higher price, so none is added if it will be there by then."""


@dataclass
class Controller:
    multiplier: float = 0.0
    integral: float = 0.0
    highest: float = 0.0
    smoothed: float = 0.0
    settled: float = 0.0
    usual_cost: float = 0.0
    time: float = 0.0
    progress_time: float = 0.0
    progress_error: float = 0.0

    def hear(self, cost: float, limit: float, now: float) -> None:
        """Of the episodes that have ended since the last call."""
        passed, self.time = max(now - self.time, 0), now
        # Far from the limit, an error in shares of it would be far too large.
        share = min(passed / SETTLING, 1) if self.usual_cost else 1
        self.usual_cost += (abs(cost) - self.usual_cost) * share
        error = (cost - limit) / (max(abs(limit), self.usual_cost) or 1)
        slope = (error - self.smoothed) / max(passed, SMOOTHING)
        self.smoothed += slope * passed
        self._integrate(error, passed)
        above = max(self.integral - 1, 0) * math.exp(STEEPNESS * min(self.smoothed, 1))
        response = PROPORTIONAL * self.smoothed + DERIVATIVE * max(slope, 0)
        self.multiplier = max(min(self.integral, 1) + above + response, 0)

    def _integrate(self, error: float, passed: float) -> None:
        trend = (self.smoothed - self.settled) / max(passed, SETTLING)
        self.settled += trend * passed
        if self.settled * self.progress_error <= (1 - PROGRESS) * self.progress_error**2:
            self.progress_time, self.progress_error = self.time, self.settled
        rate, self.highest = INTEGRAL * error, max(self.highest, self.integral)
        if error > 0 and self.integral >= NEAR * self.highest:
            rate *= math.exp((self.time - self.progress_time) / PATIENCE)
        if self.integral > 1 and self.settled + LOOK_AHEAD * trend < 0:
            rate = min(rate, 0)
        # Longer strides would overshoot, and swing more widely each time.
        change = min(max(rate, -3 * FASTEST), FASTEST) * min(passed, SMOOTHING)
        self.integral = min(max(self.integral + max(self.integral, 1) * change, 0), LARGEST)
