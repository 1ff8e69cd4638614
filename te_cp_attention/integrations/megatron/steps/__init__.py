"""Follow each step through Megatron's schedules, where its batches are still on the CPU.

`schedules` wraps a script's forward step, and `feeds` its data iterator. A batch's offsets
(`packs`) are planned for at once (`planning`), and later stand in for their copy on the GPU
(`expected`).

With `balance_microbatches`, `deals` first reads the whole step (`parcels`), weighs it (`work`) and
trades it with the other `replicas`. `objections` names what would then train differently.
"""
