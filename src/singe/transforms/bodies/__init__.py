"""What the transforms share: functions traced on stand-ins, and their gradients and effects."""
