class UserError(Exception):
    """Something that the user can put right. The message names the cause and the fix, and is shown on its own."""
