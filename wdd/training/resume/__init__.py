"""What `fit` adds to Lightning so that a stopped run goes on exactly as if it had not stopped.

| File | Job |
|---|---|
| folder.py | Choosing and locking the folder, and refusing a resume with other settings, data or code |
| position.py | wdd's part of a checkpoint, and the random state that follows from it |
| checkpointer.py | When to save, and when to stop |
| checkpoint_io.py | Writing whole files, and reading them without running code |
| trust.py | Which of a checkpoint's settings may be taken as they are |
| lightning_internals.py | Every use of Lightning's private API |
"""
