"""Puts results into words."""


def reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
