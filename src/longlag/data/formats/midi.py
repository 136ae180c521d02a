"""The notes of a MIDI file, on a grid of steps."""

from io import BytesIO

from longlag.data.files import File
from longlag.errors import LonglagError

DRUMS = 9
"""The channel whose notes name percussion instruments."""


def read_notes(file: File, steps_per_beat: int) -> list[tuple[int, int, int]]:
    """The first step, the step after the last, and the pitch of each note. A note lasts at least one step."""
    import mido

    data = file.read()
    try:
        midi = mido.MidiFile(file=BytesIO(data), clip=True)
    except Exception as error:  # mido has no one error for a damaged file
        raise LonglagError(f"{file} is not a whole MIDI file: {error or 'it ends early'}.") from None
    if midi.ticks_per_beat <= 0 or midi.type == 2:
        raise LonglagError(f"{file} is timed in frames or holds several pieces. Save it as MIDI type 0 or 1.")
    notes = []
    for track in midi.tracks:
        ticks = 0
        sounding: dict[tuple[int, int], list[int]] = {}
        for message in track:
            ticks += message.time
            if message.type in ("note_on", "note_off") and message.channel != DRUMS:
                starts = sounding.setdefault((message.channel, message.note), [])
                if message.type == "note_on" and message.velocity:
                    starts.append(ticks)
                elif starts:
                    notes.append((starts.pop(0), ticks, message.note))
        notes += [(start, ticks, pitch) for (_, pitch), starts in sounding.items() for start in starts]

    def step(ticks: int) -> int:
        return (2 * ticks * steps_per_beat + midi.ticks_per_beat) // (2 * midi.ticks_per_beat)

    return [(step(start), max(step(stop), step(start) + 1), pitch) for start, stop, pitch in notes]
