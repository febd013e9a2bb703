"""What makes the reference, the site and the snapshot of the public interface."""
