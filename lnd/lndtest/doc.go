// Package lndtest holds an in-memory backend and the suite that every backend
// passes.
//
// A [Network] is an [lnd.Driver] that needs no port, device or privilege. It has
// connections, epochs and socket buffers as a real backend does, and its methods
// script the ways in which a fabric fails. It works under testing/synctest.
// Tests of whole nodes are shorter with package transporttest, which builds on it.
//
// [Run] checks a backend against the contract in package lnd.
package lndtest
