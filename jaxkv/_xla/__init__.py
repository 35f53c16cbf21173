"""What XLA needs to be told or kept from doing, and the sizes that suit each platform."""
