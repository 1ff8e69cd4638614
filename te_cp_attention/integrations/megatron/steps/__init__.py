"""Follow each step through Megatron's schedules, where its batches are still on the CPU.

`schedules` wraps a script's forward step. As a batch leaves its loader (`loaders`), its offsets
(`packs`) are planned for (`planning`). Their way to the GPU is followed (`moves`), so that they
need not be read back (`expected`).

With `balance_microbatches`, `deals` first reads the whole step (`parcels`), weighs it (`work`),
trades it with the other `replicas`, and hands it to the script (`feeds`). `objections` names what
would then train differently.
"""
