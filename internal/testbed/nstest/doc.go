// Package nstest builds networks of hosts for tests, out of Linux network
// namespaces. It needs root, and skips the test without it.
//
//	lab := nstest.New(t)
//	sw := lab.Switch(t)
//	a, b := lab.Host(t, "a"), lab.Host(t, "b")
//	a.Plug(t, sw, "10.0.0.1/24")
//	port := b.Plug(t, sw, "10.0.0.2/24")
//	server := b.Start(t, lnet, "serve")
//	port.Detach(t)
//
// The namespaces have no name and no link to the machine's own, so any number
// of tests can use the same addresses at once. Everything ends with the test
// that made it, or with the process if that is killed.
package nstest
