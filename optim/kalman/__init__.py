"""The extended Kalman filter: what it observes, how it starts, its covariance and its update."""
