// Package scale works out how many workers each model needs.
package scale
