"""Takes back what a failed attempt did to files, so that a retry finds them as they were where it goes on from.

In the attempt's processes, `hooks`, `natives` and `programs` see each change just before it is made, and tell the
`journal`. That keeps what the change would destroy and appends an entry to the run's `log`. Each checkpoint puts a mark
there. Before a retry, the supervisor has `review` read the entries after a mark, and `undo` reverses them, last first,
as `steps` that can be reversed in turn.

A framework's call, or a script with checkpoints of its own, goes on only after the code before it has run again. So its
files are taken back like all others, and the retry puts them back at the moment when it goes on.
"""
