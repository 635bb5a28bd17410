"""The layers other than attention that mix tokens: recurrences, convolutions, and any other."""
