"""What every op stands on: choosing its form, launching, capturing, memory layouts and tolerances."""
