// Package mem allocates pages outside the Go heap, for a device to use.
package mem
