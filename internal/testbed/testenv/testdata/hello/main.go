// Hello is a program for the test of Build.
package main

func main() { println("hello") }
