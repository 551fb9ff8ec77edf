"""What runs inside a sandbox. Only this folder of l2t is visible there, so its imports are relative."""
