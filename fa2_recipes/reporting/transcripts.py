"""A stored episode, as text for the report and the terminal."""

from pydantic import BaseModel


class Turn(BaseModel):
    role: str
    text: str
    name: str = ""
    failed: bool = False
    reward: float | None = None

    @property
    def speaker(self) -> str:
        """As in "tool add (failed)"."""
        who = {"assistant": "model", "tool": f"tool {self.name[:40]}"}.get(self.role, self.role)
        return who + " (failed)" * self.failed + ("" if self.reward is None else f" (reward {self.reward:.4g})")


class Transcript(BaseModel):
    """What `Episode.record` gives."""

    observation: str
    turns: list[Turn]
    limit: str

    def rows(self) -> list[list[str]]:
        """The speaker and the whole text of each message."""
        rows = [["reset", self.observation]] if self.observation else []
        return rows + [[turn.speaker, turn.text] for turn in self.turns] + [["end", self.limit]] * bool(self.limit)

    def __str__(self) -> str:
        return "\n".join(f"{speaker}: " + text.strip().replace("\n", "\n    ") for speaker, text in self.rows())
