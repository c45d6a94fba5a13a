"""CPU classes: what each kernel and each conversion takes."""
