// Package provider is the seam between what all devices share (package host)
// and what differs by driver: driver data, ring formats and doorbells.
package provider
