"""wdd's own tab in TensorBoard.

TensorBoard's charts start on a linear axis that leaves out the highest 5% of the values, and no log file or
link can change that. An explosion happens in those 5%, so this tab draws the logged scalars itself.
"""
