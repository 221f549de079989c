"""Implicit Runge-Kutta steps of differential-algebraic equations."""
