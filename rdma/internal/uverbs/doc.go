// Package uverbs speaks the control protocol of /dev/infiniband/uverbsN, which
// is the same for every driver but for the driver data that it passes along.
//
// There are three ways in, and a Context takes the newest that the kernel has:
// an ioctl with a method of the object's own (for creating contexts and queues),
// an ioctl that wraps a command of the older write interface, and that write.
package uverbs
