"""An agent and a robot in rclpy, each in a domain of its own."""

import threading
import time
import types

import rclpy
from geometry_msgs.msg import Twist
from nav2_msgs.action import NavigateToPose
from rclpy.action import ActionClient, ActionServer, CancelResponse, GoalResponse
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.signals import SignalHandlerOptions
from std_msgs.msg import Bool, String
from std_srvs.srv import Trigger

from checks.harness import eventually

VOLATILE = QoSProfile(depth=100)
TRANSIENT_LOCAL = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)
BEST_EFFORT = QoSProfile(depth=100, reliability=ReliabilityPolicy.BEST_EFFORT)


@types.coroutine
def until(holds):
    """Makes a callback wait while its node goes on answering."""
    while not holds():
        yield


class Node:
    def __init__(self, name, domain):
        self.domain, self.context, self.running = domain, rclpy.Context(), True
        rclpy.init(args=[], context=self.context, domain_id=domain, signal_handler_options=SignalHandlerOptions.NO)
        self.node = rclpy.create_node(name, context=self.context)
        self.executor = SingleThreadedExecutor(context=self.context)
        self.executor.add_node(self.node)
        self.spinner = threading.Thread(target=self.spin, daemon=True)

    def spin(self):
        while self.running:
            self.executor.spin_once(0.02)

    def listen(self, topic, qos=VOLATILE, of_type=Bool, read=lambda message: message.data):
        """A list that grows with what a new subscriber hears."""
        heard = []
        self.node.create_subscription(of_type, topic, lambda message: heard.append(read(message)), qos)
        return heard

    def __enter__(self):
        self.spinner.start()
        return self

    def __exit__(self, *_):
        self.running = False
        self.spinner.join()
        self.executor.shutdown()
        self.node.destroy_node()
        self.context.shutdown()


class Agent(Node):
    def __init__(self, domain):
        super().__init__("agent", domain)
        self.status = self.listen("/countersign/status", of_type=String)
        self.velocity = self.node.create_publisher(Twist, "/cmd_vel", VOLATILE)
        self.navigation = ActionClient(self.node, NavigateToPose, "/navigate_to_pose")
        self.feedback = []

    def command(self, speed):
        twist = Twist()
        twist.linear.x = speed
        self.velocity.publish(twist)
        time.sleep(0.04)  # An agent's usual rate.

    def send_goal(self, x):
        """The future of the goal's acceptance."""
        goal = NavigateToPose.Goal()
        goal.pose.header.frame_id, goal.pose.pose.position.x = "map", x
        eventually(self.navigation.server_is_ready)
        return self.navigation.send_goal_async(goal, lambda sent: self.feedback.append(sent.feedback))


class Robot(Node):
    """It accepts a goal while `accepts`, and is on its way until it `arrives` or the goal is cancelled."""

    def __init__(self, domain):
        super().__init__("robot", domain)
        self.speeds = self.listen("/cmd_vel", of_type=Twist, read=lambda twist: twist.linear.x)
        self.accepts, self.arrives = True, False
        self.asked, self.cancelled = [], []
        self.navigation = ActionServer(
            self.node,
            NavigateToPose,
            "/navigate_to_pose",
            self.navigate,
            goal_callback=self.consider,
            cancel_callback=lambda _: CancelResponse.ACCEPT,
            callback_group=ReentrantCallbackGroup(),
        )

    async def consider(self, goal):
        self.asked.append(goal.pose.pose.position.x)
        await until(lambda: self.accepts)
        return GoalResponse.ACCEPT

    async def navigate(self, handle):
        x = handle.request.pose.pose.position.x
        while not (self.arrives or handle.is_cancel_requested):
            handle.publish_feedback(NavigateToPose.Feedback(distance_remaining=x))
            await pause(0.05)
        if handle.is_cancel_requested:
            handle.canceled()
            self.cancelled.append(x)
            return NavigateToPose.Result()
        handle.succeed()
        return NavigateToPose.Result(error_msg="there")

    def button(self, topic, qos=VOLATILE):
        return self.node.create_publisher(Bool, topic, qos)

    def serve_stop(self, seconds=0.0, success=True):
        """Serves /estop. Gives the calls that have come, and those that it has answered."""
        calls = types.SimpleNamespace(came=0, answered=0)

        async def answer(_, response):
            calls.came += 1
            await pause(seconds)
            calls.answered += 1
            response.success = success
            return response

        self.node.create_service(Trigger, "/estop", answer, callback_group=ReentrantCallbackGroup())
        return calls


def pause(seconds):
    end = time.monotonic() + seconds
    return until(lambda: time.monotonic() >= end)
