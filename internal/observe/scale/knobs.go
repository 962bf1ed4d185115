package scale

// K is for tuning.
var K = func(_ string, value float64) float64 { return value }
