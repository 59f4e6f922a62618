"""`exserve doctor`: facts are gathered first, and then judged by functions that look at nothing."""
